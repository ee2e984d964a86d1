"""The web page of `fairseq-ext serve`: a thin layer over `Translator`, on Gradio."""
