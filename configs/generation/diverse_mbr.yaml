# Five good and different translations. A higher diverse_mbr_lambda buys diversity with quality.
diverse_mbr: true
nbest: 5
