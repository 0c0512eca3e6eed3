"""On the site, each row of the API page's tables becomes that name's whole reference entry."""

import re

_TABLE = re.compile(r"^\| Name \| .*\n(?:\|.*\n)+", re.M)
_OPTIONS = {
    "dv.Adapter": (
        "{merge_init_into_class: false, members: [model, name, tokenizer, device, context, "
        "encoder, width, n_layers, n_heads, d_head, d_model, d_vocab, hooks, run, output_weights, "
        "final_norm, unembedding, attention_patterns]}"
    ),
    "dv.DyVec": "{inherited_members: false}",
}


def on_page_markdown(markdown, page, **_):
    def entries(table):
        return "".join(
            f"::: {name.replace('dv.', 'dyvec_tl.')}\n    options: {_OPTIONS.get(name, {})}\n\n"
            for name in re.findall(r"^\| \[`([\w.]+)", table[0], re.M)
        )

    return _TABLE.sub(entries, markdown) if page.file.src_uri == "api.md" else markdown
