import json

from transformers import AutoTokenizer

from inference_patches.suites.round import choices


def test_each_task_and_its_answer_fit_the_demos_context(checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    config = json.loads((checkpoint / "config.json").read_bytes())["text_config"]
    for task in choices._TASKS.values():
        messages = [{"role": "user", "content": task}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert len(prompt) + choices._MOST_TOKENS <= config["max_position_embeddings"]
    assert "class Flag" in choices._TASKS["edit"].partition("\n")[2]
