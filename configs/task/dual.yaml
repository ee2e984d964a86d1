defaults:
  - translation
  - _self_

_name: dual
