from fairseq_ext.corpus.factors.taggers import Tagger, register_tagger


@register_tagger("length")
class WordLengthTagger(Tagger):
    def tag_words(self, words):
        return ["long" if len(word) > 4 else "short" for word in words]
