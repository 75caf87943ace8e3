"""Which journal a request continues: the table, ownership, the state folder and its files. Imports no torch."""
