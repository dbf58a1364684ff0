"""--quantization: it rounds a 16-bit checkpoint, and changes nothing about any other."""

import pytest

from inference_patches.errors import CheckpointError
from inference_patches.runtime.inventory import imagined
from tests.support import layouts
from tests.support.checkpoints import with_draft_layer
from tests.support.doctor import examine, messages

pytestmark = pytest.mark.usefixtures("no_gpu")


@pytest.mark.parametrize(
    ("layout", "option"),
    [
        ("modelopt mixed", "modelopt"),
        ("modelopt NVFP4", "modelopt"),
        ("modelopt FP8", "modelopt_fp4"),
        ("compressed-tensors weight-only", "compressed-tensors"),
        ("compressed-tensors block FP8", "fp8"),
        ("fp8 official", "fp8"),
    ],
)
def test_naming_the_checkpoint_changes_nothing(load, checkpoint, tmp_path, layout, option):
    folder = layouts.write(layout, checkpoint, tmp_path / "plain")
    folder = with_draft_layer(folder, tmp_path / "model")
    plain, plain_options = examine(folder, imagined("2x16"))
    named, options = examine(folder, imagined("2x16"), f"--quantization {option}")
    assert (named.findings, named.model) == (plain.findings, plain.model)
    assert named.options == plain.options and "speculative_config" in plain_options
    assert options["speculative_config"]["method"] == "mtp"
    assert load(folder, quantization=option).report == load(folder).report


def test_naming_another_format_is_a_fault(load, checkpoint):
    refusal = "--quantization is modelopt, .* already quantised, as compressed-tensors. Drop"
    with pytest.raises(CheckpointError, match=refusal):
        load(checkpoint, quantization="modelopt")
    diagnosis, options = examine(checkpoint, imagined("2x16"), "-q modelopt")
    assert "Drop the option" in messages(diagnosis, "fault") and not options
