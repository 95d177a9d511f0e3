# The public names. lazy_loader reads this file at run time, and type checkers read it too.

from .api import compress as compress
from .api import drop as drop
from .api import evaluate as evaluate
from .api import find_groups as find_groups
from .api import generate as generate
from .api import load as load
from .api import plan as plan
from .api import quantize as quantize
from .api import sample as sample
from .api import save as save
from .api import tokenize as tokenize
