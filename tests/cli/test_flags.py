import pytest
from devplace.cli.flags import with_flags

from tests.support.command_line import devplace_command
from tests.support.training_runs import UNTRAINED_DIGITS


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Check `freeze=` and `inputs=`.", "Check --freeze and --input."),
        ('Pass `loss="mse"` or `resume=True`.', "Pass --loss mse or --resume."),
        ("`shuffle=False`, or `batch_size=4`", "--no-shuffle, or --batch-size 4"),
        ("`generator=` has no flag, and 'x=' is a name", "`generator=` has no flag, and 'x=' is a name"),
    ],
)
def test_keywords_become_the_commands_flags(message, expected):
    flags = ["--freeze", "--input", "--loss", "--resume", "--no-shuffle", "--batch-size"]
    assert with_flags(message, flags) == expected


@pytest.mark.parametrize(
    "options", [["--lr", 1, "--lr", 2], ["-o", "a", "--out", "b"], ["--betas", 0.1, 0.2, "--betas", 0.1, 0.3]]
)
def test_an_option_with_one_value_refuses_two(options):
    assert "takes one value" in devplace_command("train", *UNTRAINED_DIGITS, "--dry-run", *options, status=2).err


def test_the_same_value_may_be_given_twice():
    plan = devplace_command("train", *UNTRAINED_DIGITS, "--dry-run", "--json", "--lr", "0.1", "--lr=1e-1").json
    assert plan["lr"] == 0.1
