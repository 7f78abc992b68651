"""The probe's tests that use only the text of completions."""
