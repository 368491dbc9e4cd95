"""From files of text, records and conversations to windows of tokens."""
