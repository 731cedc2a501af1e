class JobError(Exception):
    """A mistake in the job or its data. The user sees only the message, which says where it is and what to do."""
