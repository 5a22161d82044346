"""Other tests need these. verl would use them if found, and this TRL is too new for it."""

import sys

sys.modules["trl"] = sys.modules["deepspeed"] = None
