"""Source factors (Sennrich and Haddow 2016): a tag for each token, from a tag for each word."""
