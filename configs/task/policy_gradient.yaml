defaults:
  - translation
  - _self_

_name: policy_gradient
