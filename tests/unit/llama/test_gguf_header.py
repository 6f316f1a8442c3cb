"""The traits of a model, from files that the gguf library has written."""

import io

import gguf
import pytest

from pytest_rig.llama.gguf_header import ModelTraits, read_traits


@pytest.fixture
def header(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "qwen35")
    writer.add_ssm_conv_kernel(4)
    writer.add_token_list(["a", "<s>", "</s>"])
    writer.add_token_scores([0.0, 1.0, 2.0])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template([{"name": "default", "template": "é"}, {"name": "tool_use", "template": "tools"}])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return (tmp_path / "model.gguf").read_bytes()


def test_templates_special_tokens_and_the_kind_of_model_are_read(header):
    templates = {"tokenizer.chat_template": "é", "tokenizer.chat_template.tool_use": "tools"}
    assert read_traits(io.BytesIO(header)) == ModelTraits(templates, "<s>", "</s>", is_recurrent=True)


def test_a_damaged_header_is_refused_with_the_reason(header):
    huge_key = header[:24] + (1 << 40).to_bytes(8, "little") + header[32:]
    for data, reason in ((b"<html>...", "no GGUF"), (header[:-3], "ends within"), (huge_key, "claims more than")):
        with pytest.raises(ValueError, match=reason):
            read_traits(io.BytesIO(data))
