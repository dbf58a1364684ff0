"""Command lines, read by our parser and held to a stock one."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inference_patches.cli import main
from inference_patches.runtime.inventory import imagined
from inference_patches.serving import arguments, doctor
from inference_patches.serving.arguments import ArgumentError
from tests.support import served
from tests.support.checkpoints import with_draft_layer

# The real `vllm` command, up to the call that would start a server.
STOCK = """
import json, sys
from inference_patches.hosts.vllm.platform import compiled_ops
compiled_ops.replace()
import vllm.platforms, vllm.platforms.cpu
vllm.platforms._current_platform = vllm.platforms.cpu.CpuPlatform()
from vllm.entrypoints.cli import main, serve
from vllm.utils.argparse_utils import FlexibleArgumentParser as Parser
parse, parsers = Parser.parse_args, []
Parser.parse_args = lambda parser: parsers.append(parser) or sys.exit()
try:
    main.main()
except SystemExit:
    Parser.parse_args = parse
for line in sys.stdin:
    options = vars(parsers[0].parse_args(json.loads(line)))
    print("READ", json.dumps(options, default=str), flush=True)
"""
# By the parser's name: the ways to type it, the words of its value, and what those mean.
MEANINGS = {
    "tensor_parallel_size": (["-tp", "--tensor-parallel", "--tensor_parallel_size"], "2", 2),
    "pipeline_parallel_size": (["-pp", "--pipeline-parallel", "--pipeline-parallel-size"], "2", 2),
    "host": (["--host", "--hos"], "0.0.0.0", "0.0.0.0"),
    "port": (["--port", "--por"], "8123", 8123),
    "api_key": (["--api-key", "--api_key", "--api-k"], "k.1", ["k.1"]),
    "max_model_len": (["--max-model-len", "--max_model_len", "--max-model"], "1K", 1024),
    "max_num_seqs": (["--max-num-seqs", "--max-num-seq"], "3", 3),
    "gpu_memory_utilization": (["--gpu-memory-utilization", "--gpu-mem"], "0.5", 0.5),
    "kv_cache_dtype": (["--kv-cache-dtype", "--kv_cache_dtype"], "fp8", "fp8"),
    "speculative_config": (["-sc.method", "--speculative-config.method"], "mtp", {"method": "mtp"}),
    "enable_prefix_caching": (["--no-enable-prefix-caching", "--no_enable_prefix_c"], None, False),
    "language_model_only": (["--language-model-only", "--language-model"], None, True),
}


@pytest.fixture(scope="module")
def drafting(checkpoint, tmp_path_factory):
    return str(with_draft_layer(checkpoint, tmp_path_factory.mktemp("draft") / "model"))


def doctors(capsys, *words):
    """The exit status, and the JSON or else the message."""
    status, (out, err) = main(["doctor", "--gpus=4x16", "--json", *words]), capsys.readouterr()
    return status, json.loads(out) if out else err


def test_what_we_plan_and_print_is_what_stock_vllm_reads(drafting, tmp_path):
    stock = subprocess.Popen(
        [sys.executable, "-c", STOCK],
        env=os.environ | served.NO_GPU,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    @settings(max_examples=40)
    @given(
        st.lists(st.sampled_from(list(MEANINGS)), unique=True), st.randoms(use_true_random=False)
    )
    def agrees(names, draw):
        groups, saved = [], {}
        for name in names:
            spellings, value, meant = MEANINGS[name]
            typed = draw.choice(spellings)
            if draw.random() < 0.3 and meant is not False:  # which stock vLLM drops from a file
                saved[draw.choice([name, name.replace("_", "-")])] = meant
            elif value is None or name == "api_key" or draw.random() < 0.5:  # a list takes all
                groups.append([typed if value is None else f"{typed}={value}"])
            else:
                groups.append([typed, value])
        if saved:
            (file := tmp_path / "serve.yaml").write_text(json.dumps(saved))
            groups.append(draw.choice([["--config", str(file)], [f"--config={file}"]]))
        # Only after a list from a file would vLLM take the model for one more of its values.
        groups.insert(0 if "api_key" in names else draw.randint(0, len(groups)), [drafting])
        line = arguments.read([word for group in groups for word in group])
        assert line.model == drafting and line.options == {n: MEANINGS[n][2] for n in names}

        diagnosis, command = doctor.examine(line.model, line.words, imagined("4x16"))
        assert "k.1" not in command.shell_line() + str(command.shown_arguments())
        printed = shlex.split(command.shell_line().replace("${API_KEY:?}", "k.1"))
        print(json.dumps(printed[printed.index("serve") :]), file=stock.stdin, flush=True)
        read = json.loads(next(out for out in stock.stdout if out.startswith("READ"))[5:])
        assert read["model_tag"] == drafting
        assert all(read[name] == MEANINGS[name][2] for name in names)
        assert read["host"] == ("0.0.0.0" if "host" in names else "127.0.0.1")
        assert command.url() == f"http://127.0.0.1:{read['port']}"
        assert diagnosis.model["tensor_parallel_size"] == read["tensor_parallel_size"]
        assert read["tensor_parallel_size"] * read["pipeline_parallel_size"] <= 4
        assert ("draft_routes" in diagnosis.model) == bool(read["speculative_config"])

    with stock:
        agrees()


@pytest.mark.parametrize(
    "typed", ["m --tokenizer m", "--tokenizer m m", "--tokenizer=m m", "m --tokenizer=m"]
)
def test_the_model_is_found_wherever_it_stands(typed):
    model, words, options = arguments.read(typed.split())
    assert (model, options) == ("m", {"tokenizer": "m"})
    assert words in (["--tokenizer", "m"], ["--tokenizer=m"])


@pytest.mark.parametrize("typed", ["-tp 2 {}", "--model {} -tp 2", "-tp 2 --model={}"])
def test_the_doctor_takes_vllms_arguments(checkpoint, capsys, typed):
    status, document = doctors(capsys, *typed.format(checkpoint).split())
    assert status == 0 and document["model"]["tensor_parallel_size"] == 2
    assert document["launch"]["arguments"][0] == str(checkpoint)


def test_false_in_a_config_file_turns_a_switch_off(tmp_path):
    (tmp_path / "a.yml").write_text("enable_prefix_caching: false\nheadless: false\n")
    line = arguments.read(["m", f"--config={tmp_path / 'a.yml'}"])
    assert line.options == {"enable_prefix_caching": False}


@pytest.mark.parametrize(
    ("typed", "saved", "message"),
    [
        ("--config=a.yaml", "host:\napi-key: k", "`host` is empty"),
        ("--host=", "", "`host` is empty"),
        ("--config a.yaml", "- host", "no file of `option: value` lines"),
        ("--config a.yaml", "config: a.yaml", "cannot name another"),
        ("--config b.yaml", "", "No such file"),
        ("--attention-backend FLASH_ATTN_V100", "", "no attention backend FLASH_ATTN_V100"),
        ("-ac.backend FLASH_ATTN_V100", "", "FLASH_ATTN_V100"),
        ("--gpu-memory-utilization nan", "", "utilization nan: input should be a finite number"),
        ("--gpu-memory-utilization 90", "", "less than or equal to 1"),
        ("--max-num-seqs 0", "", "greater than or equal to 1"),
        ("-pp 0", "", "must be 1 or more"),
        ("--tool-call-parser qwen4", "", "qwen4 is none of"),
        ("--port", "", "expected one argument"),
        ("-sc.method", "", "has no value"),
        ("--calculate-kv-scales", "", "does not know --calculate-kv-scales"),
        ("--no-such-option 1", "", r"does not know --no-such-option\."),
        ("other", "", "a word that belongs to no option"),
    ],
)
def test_a_bad_argument_gets_one_message(tmp_path, monkeypatch, typed, saved, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text(saved)
    with pytest.raises(ArgumentError, match=message) as refusal:
        arguments.read(["m", *typed.split()])
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("typed", "variables", "status", "message"),
    [
        ("-tp 8", {}, "fault", "need 8 cards, and 4 are visible"),
        ("-tp 4 -pp 2", {}, "fault", "need 8 cards, and 4 are visible"),
        ("--attention-backend FLASH_ATTN", {}, "fault", "has no code for a V100"),
        ("--enable-log-outputs", {}, "fault", "requires --enable-log-requests"),
        ("--dtype bfloat16", {}, "fault", "use --dtype half"),
        ("--api-key=", {}, "warning", "An API key is empty"),
        ("--enable-sleep-mode", {}, "fault", "Drop the option, and stop the server"),
        ("-cc.mode 3", {}, "fault", "without torch.compile"),
        (
            "",
            dict.fromkeys(["QUANT_LINEAR", "ATTENTION", "GDN_RMSNORM_ONEPASS"], "0"),
            "fault",
            "no route of inference-patches is on",
        ),
        (
            "",
            {"DECODE_FUSED": "1", "ATTENTION": "0"},
            "warning",
            "VLLM_SM70_ATTENTION=0 has no effect, since VLLM_SM70_DECODE_FUSED=1",
        ),
    ],
)
def test_what_would_fail_later_or_do_nothing_is_said_at_once(
    checkpoint, capsys, monkeypatch, typed, variables, status, message
):
    for name, value in variables.items():
        monkeypatch.setenv(f"VLLM_SM70_{name}", value)
    exit_status, document = doctors(capsys, str(checkpoint), *typed.split())
    (said,) = (
        check["message"]
        for check in document["checks"]
        if check["status"] == status and check["check"] != "driver"
    )
    assert message in said and exit_status == (status == "fault")


def test_a_list_that_swallows_the_model_is_named(checkpoint, capsys):
    status, message = doctors(capsys, "--api-key", "k", str(checkpoint))
    assert status == 2 and "--api-key takes" in message and "Put MODEL first" in message
    assert str(checkpoint) not in message


@pytest.mark.parametrize("text_config", ["qwen", 3, [1]])
def test_a_text_config_that_is_no_object_is_a_fault(tmp_path, capsys, text_config):
    config = {"model_type": "qwen3_5", "text_config": text_config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, document = doctors(capsys, str(tmp_path), "--load-format=dummy")
    assert status == 1 and "config.json" in document["checks"][-1]["message"]


def test_with_modelscope_a_folder_is_planned_and_a_name_gets_one_message(
    checkpoint, capsys, monkeypatch
):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert "--tool-call-parser" in doctors(capsys, str(checkpoint))[1]["launch"]["arguments"]
    status, document = doctors(capsys, "Qwen/Some-Model")
    assert status == 1 and "modelscope download" in document["checks"][-1]["message"]
