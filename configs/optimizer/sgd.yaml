_name: sgd
