"""Workers in processes of their own, which know of the learner only what the log tells them."""
