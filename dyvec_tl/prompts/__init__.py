"""From examples to text and token ids: the template and its encoder."""

from dyvec_tl.prompts.encoder import Encoder, check_reachable
from dyvec_tl.prompts.template import Template, as_template
from dyvec_tl.prompts.tokens import Tokens, shared_start

__all__ = ["Encoder", "Template", "Tokens", "as_template", "check_reachable", "shared_start"]
