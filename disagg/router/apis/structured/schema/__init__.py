"""The compiler from a JSON schema, or a custom tool's grammar, to Lark rules for llguidance.

    cleaning --> shapes --> json_grammar, tag_grammar --> scalar_grammar --> lark_writer

`scalar_grammar` draws on `number_ranges`, `formats` and the two `regex_` modules. What the rules cannot enforce is left
to `final_check`. All of it runs in the processes of `grammar_compiler`, except `parameter_types`.
"""
