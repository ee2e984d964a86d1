# Five samples, a little sharper than the model.
sampling: true
temperature: 0.7
nbest: 5
