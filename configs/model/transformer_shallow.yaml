# Half the depth of transformer_small, and twice as fast: for recipes that train many models.
defaults:
  - transformer_small
  - _self_

encoder_layers: 2
decoder_layers: 2
