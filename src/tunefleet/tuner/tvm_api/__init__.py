"""For people's own TVM scripts. These modules run in the script's process, which has TVM loaded."""
