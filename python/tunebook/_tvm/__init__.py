"""TVM's own ways, and facts about targets."""

from tunebook._versions import require_compatible_tvm

# Every module here imports TVM, and a wrong one crashes the interpreter instead of raising.
require_compatible_tvm()
