input()
print(int(input()))
