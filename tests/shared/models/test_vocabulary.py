import shutil
from pathlib import Path

from tokenizers import Tokenizer
from transformers import GenerationConfig

from smoothmark_shared.models.vocabulary import Vocabulary
from support import HUMAN_TEXT, load_vocabulary


def test_end_ids_include_the_optional_generation_config(tiny, tmp_path):
    directory = Path(shutil.copytree(tiny, tmp_path / "model"))
    GenerationConfig(eos_token_id=[7, 9]).save_pretrained(directory)
    assert Vocabulary(str(directory)).end_ids == {0, 7, 9}
    (directory / "generation_config.json").unlink()
    assert Vocabulary(str(directory)).end_ids == {0}


def test_truncation_in_the_tokenizer_file_is_ignored(tiny, tmp_path):
    directory, text = Path(shutil.copytree(tiny, tmp_path / "model")), HUMAN_TEXT[:500]
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.enable_truncation(8)
    tokenizer.save(str(directory / "tokenizer.json"))
    assert Vocabulary(str(directory)).encode(text) == load_vocabulary(tiny).encode(text)
