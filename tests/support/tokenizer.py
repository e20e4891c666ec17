"""A real tokenizer that needs no download."""


def small_tokenizer(texts, size=400):
    """Byte-level BPE, as GPT-2's is, trained on `texts`. Its end token is 0."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, size, special_tokens=["<eos>"], show_progress=False)
    backend = Tokenizer.from_str(trained.to_str())
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
