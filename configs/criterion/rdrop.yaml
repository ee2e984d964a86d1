# Two passes over each batch, which are made to agree. An update takes twice as long.
_name: label_smoothed_cross_entropy_with_rdrop
label_smoothing: 0.1
rdrop_alpha: 2.5
