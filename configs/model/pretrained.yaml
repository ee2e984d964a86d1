# Whichever architecture checkpoint.finetune_from_model has. Only dropout, attention_dropout and
# activation_dropout can be set here.
_name: pretrained
