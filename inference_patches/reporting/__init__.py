"""`inference-patches report`: one page on a machine, made of the other commands' JSON."""
