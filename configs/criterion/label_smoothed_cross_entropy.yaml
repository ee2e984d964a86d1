_name: label_smoothed_cross_entropy
label_smoothing: 0.1
