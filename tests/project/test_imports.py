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


@pytest.mark.parametrize(
    ("package", "version", "oldest"),
    [
        ("transformers", "4.49.0", "5.20"),
        ("transformers", "5.9.0", "5.20"),
        ("transformers", "5.19.0.dev0", "5.20"),
        ("accelerate", "1.6.0", "1.16"),
    ],
)
def test_an_integration_refuses_an_older_trainer_by_its_version(package, version, oldest):
    integration = f"fsdp_ema.integrations.{package}"
    with patch.object(import_module(package), "__version__", version), patch.dict(sys.modules):
        sys.modules.pop(integration, None)
        with pytest.raises(ImportError, match=f"{package} {oldest} or later, and {version} is"):
            import_module(integration)
