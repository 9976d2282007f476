"""The core needs none of the optional packages."""

import json
import subprocess
import sys
from importlib import import_module
from unittest.mock import patch

import pytest

OPTIONAL = "lightning pytorch_lightning transformers accelerate peft diffusers sklearn matplotlib"

PROGRAM = """
import importlib, json, sys
import fsdp_ema, fsdp_ema.cli, fsdp_ema.integrations

imported = [name for name in sys.argv[1:] if name in sys.modules]
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # as if they were not installed
errors = {}
for trainer in ("accelerate", "lightning", "transformers"):
    try:
        importlib.import_module(f"fsdp_ema.integrations.{trainer}")
    except ImportError as error:
        errors[trainer] = str(error)
print(json.dumps([imported, errors]))
"""


def test_no_optional_package_is_imported_and_a_missing_one_names_its_extra():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, *OPTIONAL.split()])
    imported, errors = json.loads(printed)
    assert imported == []
    for trainer in ("accelerate", "lightning", "transformers"):
        assert f"fsdp-ema[{trainer}]" in errors[trainer]


@pytest.mark.parametrize("version", ["4.49.0", "4.57.6", "5.9.0", "5.19.0.dev0"])
def test_the_trainer_refuses_an_older_transformers_by_its_version(version):
    integration = "fsdp_ema.integrations.transformers"
    with (
        patch.object(import_module("transformers"), "__version__", version),
        patch.dict(sys.modules),
    ):
        sys.modules.pop(integration, None)
        with pytest.raises(ImportError, match=f"transformers 5.20 or later, and {version} is"):
            import_module(integration)
