def compute_score(solution_str, **others):
    return sum(letter.isascii() and letter.isalpha() for letter in solution_str) / 16
