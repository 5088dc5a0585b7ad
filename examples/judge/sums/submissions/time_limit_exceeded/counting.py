input()
total = 0
for number in input().split():
    total += sum(1 for _ in range(int(number)))
    print(total)
