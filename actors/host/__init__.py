"""What runs actors on the host: mailboxes, cells and the office that connects them."""
