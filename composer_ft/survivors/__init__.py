"""When a rank is lost, those that are left save the last finished step, with no collective."""
