def tune_if_needed(): pass
def tune(): pass
def ops(): pass
def gpu(): pass
