"""The core needs none of the optional packages."""

import json
import subprocess
import sys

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
