"""Ordinary sentences of the lengths that people write, for trying a model that takes text."""

SENTENCES = (
    "We share a ride to work on most rainy mornings.",
    "Where is the nearest station?",
    "The soup needs more salt, but the bread was the best that I have eaten all year.",
    "Thank you!",
    "How do I reset my password if I no longer have the phone that I signed up with?",
    "Our train was an hour late.",
    "The council voted on Tuesday to close the old bridge to lorries, after engineers found "
    "cracks in two of its piers.",
    "This film is dull, and far too long.",
    "Bees tell each other where the flowers are by dancing.",
    "Please send the signed contract by 5 p.m. on Friday.",
    "What is the boiling point of water at 3,000 metres?",
    "She had never seen the sea, so they drove all night and reached the coast as the sun rose.",
    "The battery died after two weeks, and nobody answers my emails.",
    "Prices rose by 2.4% in March.",
    "A cache keeps recent results close at hand, so that they need not be worked out again.",
    "Cheap flights from Lisbon to Oslo",
    "Take one tablet twice a day with food, and see a doctor if the fever lasts for more than "
    "three days or if you find it hard to breathe.",
    "The goalkeeper saved two penalties in the second half.",
    "I would happily stay at this hotel again.",
    "Can a landlord keep the deposit for ordinary wear and tear?",
    "Glaciers carved these valleys during the last ice age, and left lakes behind as they melted.",
    "My parcel has not arrived.",
    "Whisk the eggs with the sugar until pale, then fold in the flour.",
    "The library opens at nine, except on Sundays.",
    "Although the first trial was promising, a larger study of some four thousand patients found "
    "no difference between the new drug and the one that it was meant to replace.",
    "Who wrote the music for this opera?",
    "The update fixes a crash when a file's name has a space in it.",
    "Snow is expected in the hills tonight.",
    "Children learn a second language most easily when they hear it at home every day.",
    "Is it safe to leave a slow cooker on overnight?",
    "The company will open two factories next year and hire about 800 people.",
    "He tuned the guitar, cleared his throat, and forgot the words.",
)
