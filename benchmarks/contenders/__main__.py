"""`python -m contenders MODULE FUNCTION FILE [ARGUMENT...]` writes one contender's samples to FILE, as JSON."""

import importlib
import json
import logging
import sys
from pathlib import Path

if __name__ == "__main__":
    module, function, file, *arguments = sys.argv[1:]
    logging.basicConfig(level=logging.ERROR)
    measure = getattr(importlib.import_module(f"contenders.{module}"), function)
    Path(file).write_text(json.dumps(measure(*arguments)))
