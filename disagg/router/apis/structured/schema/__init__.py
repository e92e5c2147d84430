"""Compiles a JSON schema, or a custom tool's grammar, to Lark rules for llguidance.

    cleaning --> shapes --> json_grammar, tag_grammar --> scalar_grammar --> lark_writer

`scalar_grammar` uses `number_ranges`, `formats` and the two `regex_` modules. `final_check` validates afterwards what
the rules cannot enforce. Everything but `parameter_types` runs in the subprocesses of `grammar_compiler`.
"""
