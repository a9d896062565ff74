"""VS Code, and a stand-in for Colab. `./dev matrix hosts` installs what they need, and runs them.

HOST_TOOLS names the folder that has `bin/code-server`, and `node_modules`.
"""

import os

collect_ignore_glob = [] if os.environ.get("HOST_TOOLS") else ["*"]
