"""From a bound plan to the rows of some steps, as spans of tokens. Nothing here reads one."""
