raise NotImplementedError("splitfl.compat does not offer data joining; give both parties rows with the same ids")
