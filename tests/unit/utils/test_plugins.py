"""Where an error in the user's own code is said to be."""

import json

import pytest

from megatron_rl.utils import plugins
from megatron_rl.utils.errors import ConfigError, TrainingError

FAILING_LINES = {
    "its own": "1 / 0",
    "Python's library": "import json; json.loads('{')",
    "a frozen module": "import os; os.environ['NO_SUCH_VARIABLE']",
    "an installed package": "import yaml; yaml.safe_load('{')",
    "a compiled extension": "import numpy; numpy.random.default_rng().integers(0)",
    "the trainer": "from megatron_rl.utils import plugins; plugins.load('missing.py:reward')",
}


@pytest.mark.parametrize("line", FAILING_LINES.values(), ids=FAILING_LINES)
def test_an_error_points_at_the_users_own_line(tmp_path, line):
    (path := tmp_path / "mine.py").write_text(f"def helper():\n    {line}\n\n\ndef reward():\n    helper()\n")
    with pytest.raises(TrainingError) as raised:
        plugins.call(f"{path}:reward")
    assert str(raised.value).endswith(f"(at {path}, line 2)")


def test_an_error_on_import_points_at_the_users_own_line(tmp_path):
    (path := tmp_path / "mine.py").write_text("import json\njson.loads('{')\n")
    with pytest.raises(ConfigError, match="raised JSONDecodeError") as raised:
        plugins.load(f"{path}:reward")
    assert str(raised.value).endswith(f"(at {path}, line 2)")


def test_an_error_with_no_line_of_the_users_points_at_where_it_was_raised():
    with pytest.raises(TrainingError) as raised:
        plugins.call("json:loads", "{")
    assert f"(at {json.decoder.__file__}, line " in str(raised.value)
