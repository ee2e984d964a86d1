# The model of PaddlePaddle's translation tutorial: width 512, a plain GRU decoder, no dropout.
_name: gru_attention_tutorial
