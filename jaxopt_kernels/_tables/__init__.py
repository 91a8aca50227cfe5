"""The operations on embedding tables: lookups, their sparse gradients, and steps of rows."""
