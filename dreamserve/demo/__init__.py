"""`dreamserve demo`: a task that needs the pictures, the history and the prompt, and robots that play it."""
