# Early target tokens weigh more. `criterion.decay_factor=.inf` weighs all equally.
_name: decayed_cross_entropy
decay_factor: 2.0
label_smoothing: 0.1
