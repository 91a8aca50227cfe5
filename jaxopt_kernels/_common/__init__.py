"""Names for the central types, the stored state classes, and checks of arguments and trees."""
