"""The results of a study, and the verdicts and advice derived from them. No module here loads a model or a key."""
