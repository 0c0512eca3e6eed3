from .adapter import Adapter as Adapter
from .adapter import Model as Model
from .adapting import adapt as adapt
