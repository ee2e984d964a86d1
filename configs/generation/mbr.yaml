# Minimum-Bayes-risk decoding: the one candidate that agrees best with all the others.
diverse_mbr: true
