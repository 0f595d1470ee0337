#!/usr/bin/env bash
# Puts the default environment's packages behind this one's, to save installing a second torch.
set -euo pipefail
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
"$VIRTUAL_ENV/../venv/bin/python" -c "$packages" > "$(python -c "$packages")/default.pth"
